"""Prints the first messages of a stream as the Python client sees them: read.py URL STREAM COUNT"""
import asyncio
import json
import sys
from typing import Any
from urllib.parse import unquote, urlparse

from rstream import AMQPMessage, Consumer, MessageContext, amqp_decoder


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {plain(name): plain(item) for name, item in value.items()}
    return value.decode() if isinstance(value, bytes) else value


async def read(login: dict[str, Any], stream: str, count: str) -> list[dict[str, Any]]:
    messages: asyncio.Queue[AMQPMessage] = asyncio.Queue()

    async def take(message: AMQPMessage, _: MessageContext) -> None:
        messages.put_nowait(message)

    async with Consumer(**login) as consumer:
        await consumer.subscribe(stream, take, decoder=amqp_decoder)
        taken = [await messages.get() for _ in range(int(count))]
    return [
        {
            "body": plain(bytes(message.body)),
            "properties": plain({name: value for name, value in message.properties._asdict().items() if value is not None}),
            "annotations": plain(message.message_annotations),
            "headers": plain(message.application_properties),
        }
        for message in taken
    ]


url = urlparse(sys.argv[1])
login = {"host": url.hostname, "port": url.port, "vhost": unquote(url.path[1:]), "username": "guest", "password": "guest"}
print(json.dumps(asyncio.run(read(login, *sys.argv[2:]))))

"""Runs the recipes of docs/producing.md, from its text, as a role that has only the producer's grants."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import django
import kombu
import psycopg
import sqlalchemy
from django.conf import settings

relay, node_modules, jdbc_driver = sys.argv[1:]
guide = (Path(__file__).parents[2] / "docs/producing.md").read_text()
plain, alchemy, model, task = re.findall(r"```python\n(.*?)```", guide, re.S)
[javascript] = re.findall(r"```js\n(.*?)```", guide, re.S)
[java] = re.findall(r"```java\n(.*?)```", guide, re.S)
event = {"order_id": 991, "note": 'a "naïve" one'}

owner = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
owner.execute("CREATE ROLE shop LOGIN")
subprocess.run([relay, "migrate", "--grants", "producer=shop"], check=True)
url = os.environ["DATABASE_URL"].replace("postgres@", "shop@")
broker = kombu.Connection(os.environ["AMQP_URL"].removesuffix("%2f") + "/")
queue = kombu.Queue("invoices", kombu.Exchange("billing", "topic"), "invoice.*")(broker.channel())
queue.declare()


def relay_all():
    subprocess.run([relay, "run", "--until-empty"], check=True, capture_output=True)


def check(name):
    relay_all()
    assert json.loads(queue.get(no_ack=True).body) == event
    assert queue.get(no_ack=True) is None
    print("ok", name)


with psycopg.connect(url) as connection:
    exec(plain, dict(connection=connection, key="k", event=event, json=json))
check("psycopg")

from sqlalchemy.orm import DeclarativeBase, Session  # noqa: E402


class Base(DeclarativeBase):
    pass


engine = sqlalchemy.create_engine(url.replace("postgres://", "postgresql+psycopg://"))
with Session(engine) as session, session.begin():
    exec(alchemy, dict(__name__=__name__, Base=Base, session=session, key="k", event=event))
check("SQLAlchemy")

database = dict(ENGINE="django.db.backends.postgresql", NAME="postgres", HOST="127.0.0.1", PORT=owner.info.port)
settings.configure(DATABASES={"default": {**database, "USER": "shop"}, "owner": {**database, "USER": "postgres"}})
django.setup()
names = dict(__name__="shop.models", key="k", event=event)
exec(model.replace("class Meta:", 'class Meta:\n        app_label = "shop"'), names)
check("Django")
assert names["OutboxMessage"].objects.using("owner").latest("id").payload == event

program = f"""
const client = new (require("pg").Client)({json.dumps(url)}), key = "k", event = {json.dumps(event)};
(async () => {{ await client.connect(); {javascript} await client.end(); }})();
"""
subprocess.run(["node", "-e", program], check=True, env={**os.environ, "NODE_PATH": node_modules})
check("node-postgres")

with tempfile.TemporaryDirectory() as folder:
    source = Path(folder, "Recipe.java")
    source.write_text(f"""class Recipe {{ public static void main(String[] words) throws Exception {{
        var connection = java.sql.DriverManager.getConnection(words[0]);
        String key = "k", json = words[1];
        {java}
    }} }}""")
    jdbc_url = f"jdbc:postgresql://127.0.0.1:{owner.info.port}/postgres?user=shop"
    subprocess.run(["java", "-cp", jdbc_driver, source, jdbc_url, json.dumps(event)], check=True)
    check("JDBC")

with tempfile.TemporaryDirectory() as folder:
    done = Path(folder, "done")
    Path(folder, "billing.py").write_text(f"""
import celery, pathlib
app = celery.Celery(broker={broker.as_uri(include_password=True)!r})
@app.task
def send_invoice(order_id, currency):
    pathlib.Path({str(done)!r}).write_text(f"{{order_id}} {{currency}}")
""")
    kombu.Queue("celery")(broker.channel()).declare()
    with psycopg.connect(url) as connection:
        exec(task, dict(connection=connection, json=json))
    relay_all()
    command = "-m celery -A billing worker --pool solo --without-mingle --without-gossip".split()
    worker = subprocess.Popen([sys.executable, *command], cwd=folder, stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 90
        while not (done.exists() and done.read_text()):
            assert worker.poll() is None and time.monotonic() < deadline, "the worker did not run the task"
            time.sleep(0.1)
    finally:
        worker.kill()
    assert done.read_text() == "991 EUR"
    print("ok Celery")

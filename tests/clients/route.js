// Prints the partition that the Node client picks for each key: route.js URL SUPER_STREAM KEY...
const { connect } = require("rabbitmq-stream-js-client");

async function main([address, superStream, ...keys]) {
  const url = new URL(address);
  const client = await connect({ hostname: url.hostname, port: Number(url.port), vhost: url.pathname.slice(1), username: "guest", password: "guest" });
  const publisher = await client.declareSuperStreamPublisher({ superStream }, (key) => key);
  console.log(JSON.stringify(await Promise.all(keys.map((key) => publisher.routeMessage(Buffer.from(key), {})))));
  await client.close();
}

main(process.argv.slice(2));

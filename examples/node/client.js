// Calls the server through the proxy, and prints what comes back.
import grpc from "@grpc/grpc-js";
import { ShopService } from "./schema.js";

const shop = new ShopService(process.argv[2] ?? "127.0.0.1:8080", grpc.credentials.createInsecure());
const headers = (values) => grpc.Metadata.fromHttp2Headers(values);
const refused = (error) => `${grpc.status[error.code]}: ${error.details}`;

function call(method, request, values = {}) {
  return new Promise((resolve) => {
    shop[method](request, headers(values), (error, response) => resolve(error ? refused(error) : (response.receipt ?? "OK")));
  });
}

function ask(values) {
  const words = [];
  return new Promise((resolve) => {
    shop
      .ask({ question: "Will it rain?" }, headers(values))
      .on("data", ({ text }) => words.push(text))
      .on("error", (error) => words.push(`[${refused(error)}]`))
      .on("status", () => resolve(words.join(" ")));
  });
}

const alice = { authorization: "Bearer alice-token" };
const bob = { authorization: "Bearer bob-token" };
const order = { "idempotency-key": "order-1" };

for (const n of [1, 2, 3]) {
  console.log(`code ${n}:`, await call("sendCode", { phone: "+15550100" }));
}
console.log("alice pays:", await call("pay", { cents: 500 }, { ...alice, ...order }));
console.log("alice retries:", await call("pay", { cents: 500 }, { ...alice, ...order }));
console.log("a stranger retries:", await call("pay", { cents: 500 }, order));
console.log("alice asks:", await ask(alice));
console.log("bob asks:", await ask(bob));
shop.close();

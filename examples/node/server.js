// An ordinary gRPC server. `protoguard serve` enforces the rules of shop.proto in front of it.
import grpc from "@grpc/grpc-js";
import { IdentityService, ShopService } from "./schema.js";

const accounts = new Map([
  ["Bearer alice-token", { user: "alice", vars: { plan: "pro" } }],
  ["Bearer bob-token", { user: "bob", vars: { plan: "free" } }],
]);

// The proxy asks this before it applies any rule.
function identify({ request }, respond) {
  const account = accounts.get(request.headers.authorization);
  if (!account && request.method !== "/shop.v1.ShopService/SendCode") {
    return respond(null, { refusal: { message: "Sign in first." } });
  }
  respond(null, { ...account, cacheFor: { seconds: 30 }, cacheBy: ["authorization"] });
}

function sendCode(call, respond) {
  respond(null, {});
}

let payments = 0;

function pay({ request, metadata }, respond) {
  // Only the proxy can set these headers, so long as only the proxy can reach this server.
  const header = (name) => metadata.get(name)[0] ?? "";
  const user = decodeURIComponent(header("protoguard-user"));
  const key = decodeURIComponent(header("protoguard-idempotency-key"));
  const fence = new URLSearchParams(header("protoguard-lock-tokens")).get("account");
  console.log(`${user} pays ${request.cents} cents, with key ${key} and fencing token ${fence}`);
  respond(null, { receipt: `receipt ${++payments} for ${user}` });
}

function ask(call) {
  for (const text of ["It", "depends", "on", "the", "weather."]) {
    call.write({ text, tokens: 10 });
  }
  call.end();
}

const server = new grpc.Server();
server.addService(IdentityService.service, { identify });
server.addService(ShopService.service, { sendCode, pay, ask });

const address = process.argv[2] ?? "127.0.0.1:50051";
server.bindAsync(address, grpc.ServerCredentials.createInsecure(), (error) => {
  if (error) throw error;
  console.log(`listening on ${address}`);
});

import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const includeDirs = ["proto", "third_party/proto"].map((dir) => fileURLToPath(new URL(dir, import.meta.url)));
const files = ["shop/v1/shop.proto", "protoguard/identity/v1/identity.proto"];
const packages = grpc.loadPackageDefinition(protoLoader.loadSync(files, { includeDirs, defaults: true }));

export const { ShopService } = packages.shop.v1;
export const { IdentityService } = packages.protoguard.identity.v1;

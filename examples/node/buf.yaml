version: v2
modules:
  - path: proto
  - path: third_party/proto

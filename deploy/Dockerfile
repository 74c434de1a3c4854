# The protoguard command, for `protoguard serve`. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t protoguard .
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -buildvcs=false -o /protoguard ./cmd/protoguard

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /protoguard /protoguard
USER 65532:65532
ENTRYPOINT ["/protoguard"]
CMD ["serve", "--help"]

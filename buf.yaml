version: v2
modules:
  - path: protos
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC, COMMENT_MESSAGE, COMMENT_ENUM]
  # Generate and GenerateStream share their messages, so that a client builds one request for either.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: [protos/phalanx/v1/inference.proto]
    RPC_REQUEST_STANDARD_NAME: [protos/phalanx/v1/inference.proto]
    RPC_RESPONSE_STANDARD_NAME: [protos/phalanx/v1/inference.proto]
breaking:
  use: [FILE]

"""Runs a command in a new sandbox. The server describes its own API, so nothing is generated.

pip install grpcio grpcio-reflection; eval "$(airlock env)"; python3 over_grpc.py
"""

import os
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

url = urlsplit(os.environ["AIRLOCK_URL"])
transport = grpc.ssl_channel_credentials() if url.scheme == "https" else grpc.local_channel_credentials()
key = grpc.access_token_call_credentials(os.environ["AIRLOCK_API_KEY"])
channel = grpc.secure_channel(url.netloc, grpc.composite_channel_credentials(transport, key))
api = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))


def call(service: str, name: str, **fields: object) -> Any:
    method = api.FindServiceByName(f"airlock.v1.{service}").methods_by_name[name]
    request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    return channel.unary_unary(f"/airlock.v1.{service}/{name}", request.SerializeToString, response.FromString)(request(**fields))


sandbox = call("SandboxService", "CreateSandbox")
try:
    print(call("ProcessService", "Exec", sandbox_id=sandbox.id, command="echo $((6 * 7))").stdout, end="")
finally:
    call("SandboxService", "DeleteSandbox", id=sandbox.id)

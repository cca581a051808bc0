"""translation.proto is the API reference, so each of its fields must be documented."""

from pathlib import Path

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

PROTO_DIRECTORY = Path(__file__).parents[2] / "proto"
# A source location's path alternates field numbers of descriptor.proto with indexes.
MESSAGE_TYPE_NUMBER = FileDescriptorProto.MESSAGE_TYPE_FIELD_NUMBER
FIELD_NUMBER = DescriptorProto.FIELD_FIELD_NUMBER


def test_every_proto_field_has_a_comment(tmp_path):
    output_path = tmp_path / "descriptors"
    flags = [f"-I{PROTO_DIRECTORY}", "--include_source_info", f"--descriptor_set_out={output_path}"]
    assert protoc.main(["protoc", *flags, "dragoman/v1/translation.proto"]) == 0
    [descriptor] = FileDescriptorSet.FromString(output_path.read_bytes()).file
    comments_by_path = {
        tuple(location.path): location.leading_comments.strip()
        for location in descriptor.source_code_info.location
    }

    undocumented_fields = [
        f"{message.name}.{field.name}"
        for message_index, message in enumerate(descriptor.message_type)
        for field_index, field in enumerate(message.field)
        if not comments_by_path[MESSAGE_TYPE_NUMBER, message_index, FIELD_NUMBER, field_index]
    ]
    assert undocumented_fields == []

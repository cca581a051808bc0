"""Lets a message's constructor take one string for a repeated string field.

protobuf would iterate over the string, so `Constraints(banned="Hund")` would ban four letters.
"""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor


def accept_single_strings(message_class: Any) -> None:
    """Wrap the constructor of `message_class`, which keeps its identity as a generated class."""
    initialize_message = message_class.__init__
    field_names = {
        field.name
        for field in message_class.DESCRIPTOR.fields
        if field.is_repeated and field.type == FieldDescriptor.TYPE_STRING
    }

    def initialize_with_lists(message: Any, **fields: Any) -> None:
        for name in field_names:
            if isinstance(fields.get(name), str):
                fields[name] = [fields[name]] if fields[name] else []
        initialize_message(message, **fields)

    message_class.__init__ = initialize_with_lists

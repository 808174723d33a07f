"""The part of XLA's HloModuleProto that we read and write.

jaxlib ships no schema. Protobuf carries the fields that are not declared here through unchanged.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is its number and its type. A list of one type is a repeated field.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Layout": {"minor_to_major": (1, ["int64"])},
    "Shape": {
        "element_type": (2, "int32"),
        "dimensions": (3, ["int64"]),
        "tuple_shapes": (4, ["Shape"]),
        "layout": (5, "Layout"),
        "is_dynamic_dimension": (6, ["bool"]),
    },
    "Metadata": {"op_name": (2, "string")},
    "Aliasing": {"output_shape_index": (1, ["int64"]), "operand_index": (2, "int64")},
    "Payload": {"value": (1, "bytes"), "id": (2, "int64")},
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "tuple_index": (13, "int64"),
        "custom_call_target": (28, "string"),
        "id": (35, "int64"),
        "operand_ids": (36, ["int64"]),
        "control_predecessor_ids": (37, ["int64"]),
        "called_computation_ids": (38, ["int64"]),
        "backend_config": (43, "bytes"),
        "constrain_layout": (56, "bool"),
        "operand_shapes_with_layout": (57, ["Shape"]),
        "output_operand_aliasing": (74, ["Aliasing"]),
        "custom_call_api_version": (77, "int32"),
        "backend_config_payload": (99, "Payload"),
    },
    "Computation": {
        "name": (1, "string"),
        "instructions": (2, ["Instruction"]),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
    },
    "Module": {
        "name": (1, "string"),
        "computations": (3, ["Computation"]),
        "entry_computation_id": (6, "int64"),
        "payloads": (22, ["bytes"]),
    },
}


def _build_pool() -> descriptor_pool.DescriptorPool:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number, label=field_type.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, kind = field_type.LABEL_REPEATED, kind[0]
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_pool = _build_pool()
Module: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Module"))
Instruction: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Instruction"))
Shape: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Shape"))

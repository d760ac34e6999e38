"""The names and numbers of the `.ckpt` format, as MindSpore 2.7 writes it."""

import torch

# Field numbers of the messages Checkpoint, Entry and Tensor.
CHECKPOINT_ENTRY = 1
ENTRY_NAME, ENTRY_TENSOR, ENTRY_MAP = 1, 2, 3
TENSOR_DIMS, TENSOR_DTYPE, TENSOR_CONTENT = 1, 2, 3

PLAIN_START = b"\x0a"
"""A plain file has no header: this is the tag of its first entry."""

CRC_MARK = b"crc_num"
CRC_BYTES = 10
TRAILER_BYTES = len(CRC_MARK) + CRC_BYTES

SLICE_BYTES = 2**29
"""A larger tensor is stored as consecutive entries of one name."""

STRING = "str"
STRING_ENCODING = "utf-32-le"

DTYPES = {
    "Float16": torch.float16,
    "Float32": torch.float32,
    "Float64": torch.float64,
    "BFloat16": torch.bfloat16,
    "Int8": torch.int8,
    "Int16": torch.int16,
    "Int32": torch.int32,
    "Int64": torch.int64,
    "UInt8": torch.uint8,
    "UInt16": torch.uint16,
    "UInt32": torch.uint32,
    "UInt64": torch.uint64,
    "Bool": torch.bool,
}

"""How large an input may be. Each is well above any real LoRA, and is checked before allocating."""

TENSORS = 100_000
KEY_LENGTH = 1000
HEADER_BYTES = 100_000_000  # the limit of the safetensors format
CONFIG_BYTES = 10_000_000
PADDING_BYTES = 2**24  # zeros after the last tensor
PATTERN_STEPS = 10**8  # the ways in which one of PEFT's patterns could match one name
PATTERN_SECONDS = 3  # for all patterns and names of a file
RANK = 8192
# For one LoHa or LoKr layer as a dense matrix. The largest real weights have a third as many.
EXPANDED_VALUES = 2**30
# A pickle's tensors can be larger than its file: they can be compressed, or repeat one value.
PICKLE_EXPANSION = 20

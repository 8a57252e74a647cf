"""The largest inputs that are read. docs/inputs.md lists them; each is far above real use."""

HEADER_BYTES = 100_000_000  # the safetensors format's own limit
TENSORS = 200_000
EXPANDED_CHARACTERS = 200_000  # of all the variables in a launch line
PICKLE_ENTRIES = 1_000_000  # keys and list items, at every depth
SHARDS = 10_000
CONFIG_BYTES = 4 * 2**20
LARGE_JSON_BYTES = 64 * 2**20  # shard indexes and tokenizers
JSON_DEPTH = 64
JSON_VALUES = 4_000_000  # each costs up to about 100 bytes once parsed
DRAFTER_LAYERS = 4096
PROMPT_FILE_BYTES = 32 * 2**20
PROMPT_CHARACTERS = 2_000_000
PROMPTS = 100_000

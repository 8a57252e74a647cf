"""A small tokenizer in the files that Kimi's repos have."""

import json
from base64 import b64encode
from itertools import product

LETTERS = "ab A'1\n中文"
# Every run of up to three letters is a token, so that any other split of a text shows.
_RUNS = ("".join(run).encode() for size in (1, 2, 3) for run in product(LETTERS, repeat=size))
_TOKENS = [*(bytes([x]) for x in range(256)), "中".encode()[:2], "文".encode()[:2], *_RUNS]
RANKS = {token: rank for rank, token in enumerate(dict.fromkeys(_TOKENS))}
_OFFSETS = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<think>": 22, "[UNK]": 254, "[PAD]": 255}
NAMED = {name: len(RANKS) + offset for name, offset in _OFFSETS.items()}
TEMPLATE = "{% for turn in messages %}{{ turn.content }}<|im_end|>{% endfor %}<think>"


def save_kimi_tokenizer(folder, module="tokenization_kimi"):
    lines = (b"%s %d\n" % (b64encode(token), rank) for token, rank in RANKS.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            token: {"content": name, "special": name != "<think>"} for name, token in NAMED.items()
        },
        **{f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "unk", "pad")},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / f"{module}.py").write_text("raise SystemExit('the code of the repo was run')")
    return folder

"""Runs llama.cpp's converter on models with a toy tokenizer: CONVERTER ARGUMENTS_AS_JSON..."""

import json
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    converter, *runs = sys.argv[1:]
    home = Path(converter).parent
    sys.path[:1] = [str(home), str(home / "gguf-py")]
    from conversion import base

    base.TextModel.prepare_metadata = base.ModelBase.prepare_metadata
    for arguments in runs:
        sys.argv = [converter, *json.loads(arguments)]
        runpy.run_path(converter, run_name="__main__")

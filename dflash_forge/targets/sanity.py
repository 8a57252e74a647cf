# forwarder
# ruff: noqa
# mypy: ignore-errors
def sample_tokens(files): return files.easy_text
def check_loss(files, tokens, logits): return files.check_loss(logits) if tokens else []

"""Compares the results of `swin.evaluate`, whose nested entries `pytest.approx` cannot read."""


def flat(result, prefix=""):
    """Return every number in a nested result under its dotted path. A name becomes a path too."""
    if isinstance(result, str):
        return {f"{prefix}.{result}": 1}
    if not isinstance(result, (dict, list)):
        return {prefix: result}
    items = result.items() if isinstance(result, dict) else enumerate(result)
    return {k: v for key, item in items for k, v in flat(item, f"{prefix}.{key}").items()}

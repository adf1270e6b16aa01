def sentence(words: list[str]) -> str:
    return " ".join(words) + "\n"

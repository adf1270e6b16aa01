from pathlib import Path

from wording import sentence

words = [Path(path).read_text().strip() for path in snakemake.input]
Path(snakemake.output[0]).write_text(sentence([*words, snakemake.config["word"], str(snakemake.threads)]))

"""The command line: python -m pix2seq_jax.main --help"""

from common.cli.main import main
from common.ops.huge_pages import restart_with_huge_pages

if __name__ == "__main__":
    restart_with_huge_pages("pix2seq_jax.main")
    raise SystemExit(main("pix2seq"))

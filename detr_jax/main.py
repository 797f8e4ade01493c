"""The command line: python -m detr_jax.main --help"""

from common.cli.main import main, restart_with_huge_pages

if __name__ == "__main__":
    restart_with_huge_pages()
    raise SystemExit(main("detr"))

from tests.server.conftest import model_directory, tokenizer

__all__ = ["model_directory", "tokenizer"]

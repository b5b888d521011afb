"""The parts of a response grammar: schema normalization, Lark rules and each family's tool call syntax."""

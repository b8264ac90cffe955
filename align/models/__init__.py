"""The policy's forward pass, through a stock transformers model.

`policy.Policy` is the interface of a model back end, and `packed` and `padded` implement it.
`backends.create_policy` returns the first that reproduces the stock model.
"""

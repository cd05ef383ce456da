"""`node eval` and `node sample`.

`checkpoint` opens a model and continues a prompt, `texts` tokenizes the text to evaluate on, and
`scores` computes loss, perplexity and accuracy.
"""

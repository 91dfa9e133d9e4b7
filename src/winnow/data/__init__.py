"""Turn a dataset spec into token files.

`sources` finds what a spec names, and `files` reads the local ones. `rows` recognises a row as text or a conversation,
`chat` renders that in the model's template, and `sampling` draws and packs the tokens. `tokens` reads them back.
"""

"""What mlassay keeps on disk.

`files` reads, writes and locks single files. `cache` holds compiled programs, weights and
downloads; start at `Cache.entry`. `download` fills it from HTTP servers and the Hugging Face hub.
`redaction` keeps credentials out of whatever is written.
"""

"""One turn: admission, tools, formats, compaction, truncation and token counts."""

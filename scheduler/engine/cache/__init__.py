"""The KV cache as the scheduler sees it: its blocks, what each sequence holds, and their copies in the mirror."""

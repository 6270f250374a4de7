"""The cache as the scheduler sees it: blocks and states, what each sequence holds, and their copies in the mirror."""

"""What a group does about its weights while it runs: updates, sleep, and the check of an adapter."""

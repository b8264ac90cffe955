"""From files to prompts: readers, splits and the prompt encoder."""

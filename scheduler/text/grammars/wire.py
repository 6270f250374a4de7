"""The kinds of frame between the scheduler and a grammar process. A subject is the id of a guide or a grammar."""

START, DEFINE, FORGET, ADVANCE, CLOSE = range(5)
"""To the process. DEFINE and FORGET are about a grammar, and ADVANCE and CLOSE about a guide.

START and DEFINE carry a line of JSON and then a long text as it is: the tokenizer, or the constraint.
"""

MASK, SLOW_MASK, ERROR, SUSPECTED, ENDING, BUSY = range(6)
"""From it: a mask, a mask that took long, or the text of an error. A mask may be followed by those after guesses.

BUSY says that a long job is running within its budget, however slow the machine.

A process that has passed a limit answers the guides that may be the cause with ERROR or SUSPECTED, and the rest with
one ENDING.
"""

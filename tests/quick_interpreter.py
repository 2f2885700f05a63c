"""Spare Triton's interpreter nearly half of its time.

It replaces every function of `triton.language` with its own anew for each launch, and for each call
that a kernel makes. Nothing compiles in a process that interprets, so once is enough.
"""

from triton.runtime import interpreter


def patch_language_once():
    patch, patched = interpreter._patch_lang, set()

    def patch_for_new_module(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()  # Empty, so the end of a launch restores nothing.

    interpreter._patch_lang = patch_for_new_module

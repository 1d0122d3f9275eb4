"""Implements `stallwatch completion`, which prints a shell's completion script."""

import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> int:
    """Print a shell's completion script, for its start-up file.

    \b
    bash:  eval "$(stallwatch completion bash)"
    zsh:   eval "$(stallwatch completion zsh)", after compinit
    fish:  stallwatch completion fish | source
    """
    from click.shell_completion import shell_complete

    root = click.get_current_context().find_root().command
    return shell_complete(root, {}, "stallwatch", "_STALLWATCH_COMPLETE", f"{shell}_source")

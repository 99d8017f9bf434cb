"""Defines `matchyard completion`, which prints the script that teaches a shell our commands and flags."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands in your shell.

    \b
    bash, in ~/.bashrc:  eval "$(matchyard completion bash)"
    zsh, in ~/.zshrc:    eval "$(matchyard completion zsh)"
    fish:                matchyard completion fish > ~/.config/fish/completions/matchyard.fish
    """
    completer = get_completion_class(shell)
    assert completer
    root = click.get_current_context().find_root().command
    click.echo(completer(root, {}, "matchyard", "_MATCHYARD_COMPLETE").source())

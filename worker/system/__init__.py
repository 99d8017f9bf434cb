"""The files, processes and cgroups of the machine. Every other part of the bot builds on these."""

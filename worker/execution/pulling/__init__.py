"""Pulls container images from registries for `--pull-images`, and keeps them unpacked."""

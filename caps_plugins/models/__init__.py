"""Complete networks, as standalone `nn.Module`s. Import them from `caps_plugins`."""

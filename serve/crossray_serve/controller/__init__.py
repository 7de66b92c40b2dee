"""The control plane: it watches the registry, and rolls out each new release next to the active one."""

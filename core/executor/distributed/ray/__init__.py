"""The executor "ray", which places ranks on the nodes of a cluster."""

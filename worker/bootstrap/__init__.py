"""What a console does on a node without an agent: find one, install one, start one, end one.

The console sends these modules with every call, so they need nothing on the node but Python.
"""

"""Serves several replicas behind one port."""

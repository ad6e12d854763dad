"""This package describes each device, and holds the only imports of a vendor's package."""

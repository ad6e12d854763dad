"""The devices: what each can do, and the only imports of a vendor's package."""

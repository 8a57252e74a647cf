"""`dflash-forge export`"""

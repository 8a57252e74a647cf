"""`dflash-forge tune`"""

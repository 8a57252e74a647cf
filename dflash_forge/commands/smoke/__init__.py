"""`dflash-forge smoke`"""

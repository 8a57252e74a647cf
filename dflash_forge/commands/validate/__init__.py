"""`dflash-forge validate`"""

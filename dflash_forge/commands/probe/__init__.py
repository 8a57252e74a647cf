"""`dflash-forge probe`"""

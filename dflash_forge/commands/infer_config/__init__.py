"""`dflash-forge infer-config`"""

type: adam

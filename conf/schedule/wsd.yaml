type: wsd

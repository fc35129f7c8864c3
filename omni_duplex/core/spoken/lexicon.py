"""The words behind English signs and abbreviations."""


def _table(entries: str) -> dict[str, str]:
    """From "short=long" entries between semicolons. Several short forms may share one, by "|"."""
    pairs = (entry.strip().rpartition("=") for entry in entries.split(";"))
    return {short: long for shorts, _, long in pairs for short in shorts.split("|")}


# A "/" divides the singular from a plural that is not made with "s".
UNITS = _table("""
    km=kilometer; m=meter; cm=centimeter; mm=millimeter; μm=micrometer; nm=nanometer; mi=mile;
    ft=foot/feet; yd|yds=yard; kg=kilogram; g=gram; mg=milligram; μg|mcg=microgram; lb|lbs=pound;
    oz=ounce; fl oz=fluid ounce; L|l=liter; mL|ml=milliliter; dL|dl=deciliter; gal=gallon; qt=quart;
    tsp=teaspoon; tbsp|Tbsp=tablespoon; h|hr|hrs=hour; min|mins=minute; s|sec|secs=second;
    ms=millisecond; μs=microsecond; ns=nanosecond; wk|wks=week; mo|mos=month; yr|yrs=year;
    mph=mile per hour/miles per hour; kph|kmh=kilometer per hour/kilometers per hour;
    mpg=mile per gallon/miles per gallon; rpm=revolution per minute/revolutions per minute;
    bpm=beat per minute/beats per minute; fps=frame per second/frames per second;
    sq ft=square foot/square feet; sq mi=square mile; sq m=square meter; sq km=square kilometer;
    KB|kB=kilobyte; MB=megabyte; GB=gigabyte; TB=terabyte; PB=petabyte; MiB=mebibyte; GiB=gibibyte;
    kbps|Kbps=kilobit per second/kilobits per second; Mbps=megabit per second/megabits per second;
    Gbps=gigabit per second/gigabits per second; Hz=hertz/hertz; kHz=kilohertz/kilohertz;
    MHz=megahertz/megahertz; GHz=gigahertz/gigahertz; W=watt; kW=kilowatt; MW=megawatt; GW=gigawatt;
    kWh=kilowatt hour; V=volt; kV=kilovolt; mA=milliamp; mAh=milliamp hour; dB=decibel; px=pixel;
    cal|kcal=calorie; hp=horsepower/horsepower; kPa=kilopascal;
    mmHg=millimeter of mercury/millimeters of mercury; °|º=degree; %=percent/percent;
    psi=pound per square inch/pounds per square inch; ¢=cent; "|″|in.=inch/inches; ′=foot/feet;
    °F|° F|℉=degree Fahrenheit/degrees Fahrenheit; °C|° C|℃=degree Celsius/degrees Celsius
""")
# The whole unit, then its hundredth.
CURRENCIES = _table("""
    $=dollar,cent; US$|USD=U S dollar,cent; C$|CA$|CAD=Canadian dollar,cent; €|EUR=euro,cent;
    A$|AU$|AUD=Australian dollar,cent; £|GBP=pound,penny/pence; ¥|JPY=yen/yen,; CNY=yuan/yuan,;
    ₹|INR|Rs.|Rs=rupee,paisa/paise; ₩|KRW=won/won,; CHF=Swiss franc,centime;
    R$|BRL=real/reais,centavo; MXN=Mexican peso,centavo; ₽=ruble,kopeck; ₿|BTC=bitcoin,
""")
SCALES = _table("""
    k|K|thousand=thousand; m|M|mn|MM|million=million; b|B|bn|billion=billion; T|tn|trillion=trillion
""")
MONTH_NAMES = (
    *("January", "February", "March", "April", "May", "June", "July", "August", "September"),
    *("October", "November", "December"),
)
MONTHS = {form: name for name in MONTH_NAMES for form in (name, name[:3])} | {"Sept": "September"}
DAYS = _table("""
    Mon=Monday; Tue|Tues=Tuesday; Wed=Wednesday; Thu|Thur|Thurs=Thursday; Fri=Friday; Sat=Saturday;
    Sun=Sunday
""")
# Before a name.
TITLES = _table("""
    Mr=Mister; Mrs=Missus; Ms=Miz; Dr=Doctor; Prof=Professor; Rev=Reverend; Hon=Honorable; St=Saint;
    Fr=Father; Gen=General; Col=Colonel; Maj=Major; Capt=Captain; Lt=Lieutenant; Sgt=Sergeant;
    Adm=Admiral; Gov=Governor; Sen=Senator; Rep=Representative; Pres=President; Mt=Mount; Ft=Fort
""")
# After a name.
STREETS = _table("""
    St=Street; Dr=Drive; Ave|Av=Avenue; Blvd=Boulevard; Rd=Road; Ln=Lane; Ct=Court; Pl=Place;
    Sq=Square; Hwy=Highway; Pkwy=Parkway; Ter=Terrace; Cir=Circle; Jr=Junior; Sr=Senior;
    Inc=Incorporated; Ltd=Limited; Corp=Corporation; Co=Company; Bros=Brothers
""")
COMPASS = _table(
    "N=North; S=South; E=East; W=West; NE=Northeast; NW=Northwest; SE=Southeast; SW=Southwest"
)
# Before a number.
LABELS = _table("""
    No|no|№=number; Nos=numbers; Apt|apt=apartment; Ste=suite; Rm=room; Bldg|bldg=building;
    Fl=floor; Ext|ext=extension; Vol|vol=volume; Ch|ch|Chap=chapter; Fig|fig=figure; Sec=section;
    p=page; pp=pages; Hwy=highway; Rte=route; ca=circa; §=section
""")
ABBREVIATIONS = _table("""
    e.g.=for example; i.e.=that is; etc.|etc=et cetera; vs.|vs=versus; approx.=approximately;
    Dept.|dept.=department; w/o=without; w/=with; N/A|n/a=not applicable; P.O.=P O; a.k.a.=A K A;
    24/7=twenty-four seven; 9/11=nine eleven; 50/50=fifty fifty; 401(k)|401k=four oh one K;
    and/or=and or; WWI=World War One; WWII=World War Two; C++=C plus plus; C#=C sharp; F#=F sharp;
    Q&A=Q and A; AT&T=A T and T; 20/20 vision=twenty twenty vision; 49ers=forty-niners
""")
SIGNS = _table("""
    &=and; @=at; +=plus; ==equals; ===|====is equal to; !=|≠=is not equal to; <=less than;
    >=greater than; <=|≤=less than or equal to; >=|≥=greater than or equal to; ±|+/-=plus or minus;
    ×=times; ÷=divided by; ≈=is about; ->|→|=>=to; *=star; #=pound; %=percent; _=underscore;
    /=slash; \\=backslash; ^=caret; ~=tilde; $=dollar; €=euro; £=pound; °=degrees; ²=squared;
    ³=cubed; √=the square root of; ∞=infinity; ©=copyright; ®=registered; ™=trademark; §=section
""") | {"|": "vertical bar"}
# Within an address.
ADDRESS_SIGNS = SIGNS | _table(".=dot; -=dash; :=colon; ?=question mark; #=hash; ,=comma")
# A number after one of these is a code, and is read digit by digit.
CODE_WORDS = (
    "code|pin|passcode|password|otp|zip|postcode|id|account|confirmation|reference|tracking|serial"
    "|ticket|order|invoice|policy|claim|case|booking|routing|extension|ext|number|digits|ending"
    "|call|dial|text|phone|fax|cvv"
)
# A Roman numeral after one of these is a cardinal. After another name it is an ordinal.
ROMAN_LABELS = (
    "War|Part|Chapter|Volume|Vol|Book|Act|Scene|Phase|Stage|Type|Class|Level|Section|Article|Title"
    "|Appendix|Schedule|Episode|Bowl|Grade|Tier|Division|Mark|Rocky|Fantasy|Apollo|Vatican|Series"
)
MONARCHS = (
    "Henry|Edward|George|Charles|James|William|Richard|Elizabeth|Mary|Louis|Philip|Felipe|Francis"
    "|Napoleon|Nicholas|Alexander|Peter|Catherine|Ivan|Frederick|Paul|John|Pius|Leo|Benedict|Ramses"
)

"""Everyday words for the demo's lines."""

ENGLISH = """
about above across address after again air amount and animal answer apple area autumn back balance bank basket because
before begin below between bird black blue boat book box bread bridge bright brown build busy call card carry cash
change check child city clean clock close cloud coffee cold colour copy corner count country cover customer dance dark
date day deliver desk discount door double dozen draw drink early earth east edge eight engine equal evening every
exact example exit extra family farm field figure first five flower follow food forest four fox free fresh friend from
fruit garden gift glass gold good green group half hand happy heavy high hold home horse hour house idea invoice island
item jacket join journey juice jump just keep key kind kitchen know lake large lazy learn letter light line little long
lunch machine make map market member milk minute money month moon morning mountain music name near next night north
note number ocean office open orange order page paper payment people picture place plant please point price print
puzzle quantity quarter question quick quiet rain read receipt return rice right river road room round sale salt school
second service seven shop silver six size small snow south speak spring square station stone store street sugar summer
table tax tea thank the three ticket time today total town train tree twelve under unit until value very village visit
voice walk warm water week weight welcome west white window winter with wood word work write year yellow young zero zone
"""

VIETNAMESE = """
an anh ánh áo ăn âm ấm ẩm ba bà bác bài bàn bạn bán bánh bảo bảy bão bắc bằng bên bệnh biển biết bình bò bóng bố bốn
bộ bởi bún buổi bữa bưởi bước cá cà các cách cảm cao cần cầu cây cậu chào cháu chậm chè chị chỉ chiều chim chín chính
cho chỗ chợ chủ chú chúng chuyện chữ chưa có cỏ con còn cô công cổng cơm cỡ của cũ cùng cũng cuối cuộc cửa cứu dài dân
dẫn dễ dịch diễn du dừa dưới dựng đà đã đại đất đầu đây đẹp đèn đêm đến để đi địa điện đình đỏ đọc đón đông đồng đổi
đơn đời đúng đứng được đường em ếch gà gạo gặp gần ghế gì gia giá giấy gió giờ giữa gỗ gửi hà hai hải hàng hãy hẹn hè
hết hiểu hoa hóa họ học hỏi hồ hội hôm hơn hợp huế hương hữu ích ít kém kẻ kể khách khi khỏe không kỳ kỹ kỷ ký là lá
làm lạnh lạt lẫn lẽ lên lễ lịch lòng lỗi lớn lớp lúa lực lưỡi lượng lý mai màu máy mắt mặt mẫu mẹ mèo miền mình mỗi một
mới mở mua mùa mũi mưa mười mỹ nam này năm nắng nẵng ngày nghe nghề nghĩ nghỉ ngõ ngọt ngủ ngữ người nhà nhanh nhẹ
nhiều nhỏ nhớ những nói nội núi nữa nước ông ở phải phê phía phong phố phở phút phụ quả quá quận quê quốc quý quyển ra
rau rất rẻ rõ rồi rộng rừng sách sáng sài sau sáu sắc sẵn sẽ sinh số sông sống sữa sử sự tay tám tại tết tên thành
tháng thắng thẳng thấy thẻ thế thị thích thời thu thuế thủ thư thứ tiền tiếng tìm tỉnh tĩnh toán tôi tối tổng trà
trăng trẻ trên trong trời trung trước trường tuần tuổi từ tự tỷ uống ước và vàng vào văn vẫn vẽ về việc việt vị võ vở
với vui vũ vườn xa xanh xã xe xem xin xuân xưa ý yên yêu
"""
